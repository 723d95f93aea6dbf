"""Fetches the text of a GitHub issue, with the comments of its author."""

import os
import re
from typing import Any

from pytest_vllm_repro.support.errors import BadInput, Blocked
from pytest_vllm_repro.support.reading import USUAL, parse_json

API_SETTING = "GITHUB_API_URL"

_ISSUE = re.compile(r"https://github\.com/(\w[\w.-]*/[\w.-]*\w)/(?:issues|pull)/(\d+)/?(?:[?#].*)?", re.ASCII)


def issue_text(address: str) -> str:
    """Return an issue and its author's comments. Other people's often show another crash."""
    if not (found := _ISSUE.fullmatch(address)):
        raise BadInput(f"{address} is not a GitHub issue's address. Download the log, and name the file.")
    api = os.environ.get(API_SETTING, "https://api.github.com").rstrip("/")
    issue = _get(url := f"{api}/repos/{found[1]}/issues/{found[2]}")
    try:
        comments = _get(f"{url}/comments?per_page=100") if issue.get("comments") else []
        own = [comment["body"] for comment in comments if comment["user"] == issue["user"]]
        return "\n\n".join(filter(None, [issue["title"], issue["body"], *own]))
    except (LookupError, TypeError, AttributeError):
        raise Blocked(f"{url} did not answer as GitHub's API does. Check {API_SETTING}.") from None


def _get(url: str) -> Any:
    import httpx  # Reading a file need not pay for it.

    token = os.environ.get("GITHUB_TOKEN")
    headers = {"Accept": "application/vnd.github+json"} | (
        {"Authorization": f"Bearer {token}"} if token else {}
    )
    body = bytearray()
    try:
        with httpx.stream("GET", url, headers=headers, timeout=30, follow_redirects=True) as reply:
            if reply.status_code == httpx.codes.NOT_FOUND:
                raise BadInput(
                    f"{url} does not exist. Check the address, or export GITHUB_TOKEN if it is private."
                )
            for chunk in reply.raise_for_status().iter_bytes():
                body += chunk
                if len(body) > USUAL.size:
                    raise BadInput(
                        f"{url} is larger than 10 MiB, which is the limit. Save its log as a file."
                    )
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        problem = str(error).partition("\n")[0] or type(error).__name__
        raise Blocked(f"cannot read {url} ({problem}). Save the issue's text, and name the file.") from None
    return parse_json(body.decode(errors="replace"), url)
