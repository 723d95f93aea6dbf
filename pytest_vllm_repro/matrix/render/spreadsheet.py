"""The matrix as CSV: one line for each cell that has a result."""

import csv
import io
from functools import lru_cache

from pytest_vllm_repro.matrix.answers import MatrixReport
from pytest_vllm_repro.support.text import one_line

_HEADER = (
    "case kind build hardware state verdict hits trials stale doubtful test why masked_by "
    "build_spec build_version build_id devices driver cuda started simulated"
)
_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")
_LONGEST_FIELD = 2000


def render_csv(report: MatrixReport) -> str:
    out = io.StringIO()
    # With every text quoted, a spreadsheet that splits at semicolons cannot find a formula inside one.
    writer = csv.writer(out, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(_HEADER.split())
    for table in report.matrix.tables:
        for row, cells in table.cells.items():
            for column, cell in cells.items():
                result = cell.lead.result
                sample, build, devices = result.sample, result.build, result.sample.devices
                writer.writerow(
                    (
                        *map(_text, (row.id, row.kind, column.label, table.hardware)),
                        *(cell.state.value, cell.verdict, cell.hits, cell.trials),
                        *(int(cell.stale), int(cell.doubtful)),
                        *map(_text, (result.test.name, sample.why, sample.masked_by)),
                        *map(_text, (build.spec, build.version, build.id)),
                        devices.number,
                        *map(_text, (devices.driver, devices.cuda, sample.started)),
                        int(table.simulated),
                    )
                )
    return out.getvalue()


@lru_cache(maxsize=4096)
def _text(value: str | None) -> str:
    text = one_line(value or "", _LONGEST_FIELD)
    return "'" + text if text.startswith(_FORMULA_STARTS) else text
