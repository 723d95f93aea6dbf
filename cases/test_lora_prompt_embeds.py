"""With LoRA, a batch that has both tokens and prompt embeddings makes a kernel overrun its buffers.

The V1 model runner gives the embedding layer only the batch's tokens, while LoRA's row numbers still count
the embeddings too. The adapter's expand kernel so reads and writes rows that its tensors do not have. A real
card faults only if they lie in unmapped memory, and otherwise goes on. Only models that let an adapter change
`embed_tokens` are hit, such as Llama. The report mixes the two by load; here one chat message has both.

That runner was never repaired. From 0.29 the V2 runner takes prompt embeddings, and 0.34 removed V1.
"""

import base64
import io
import struct
import zipfile

import pytest

from pytest_vllm_repro import Bug, Crash, models

BUG = Bug(
    id="lora-prompt-embeds-overrun",
    title="LoRA's embedding kernel overruns its buffers in a batch with prompt embeddings",
    url="https://github.com/vllm-project/vllm/issues/51122",
    symptom=Crash(match="illegal memory access", frame="add_lora_embedding"),
    affects=">=0.21,<0.34",
)
MODEL = models.llama(num_hidden_layers=1)
ROWS = 400

pytestmark = [
    pytest.mark.gpu(vendor="nvidia"),
    pytest.mark.needs_vllm(">=0.21", reason="prompt embeddings in chat messages"),
]


def saved_zeros(rows, width):
    """Return what `torch.save` writes for a float32 matrix of zeros, in base64."""

    def numbers(*values):
        return b"".join(b"J" + struct.pack("<i", value) for value in values)

    def text(value):
        return b"X" + struct.pack("<I", len(value)) + value

    storage = text(b"storage") + b"ctorch\nFloatStorage\n" + text(b"0") + text(b"cpu") + numbers(rows * width)
    layout = numbers(0) + b"(" + numbers(rows, width) + b"t(" + numbers(width, 1) + b"t"
    pickled = b"\x80\x02ctorch._utils\n_rebuild_tensor_v2\n((" + storage + b"tQ" + layout + b"\x89}tR."
    saved = io.BytesIO()
    with zipfile.ZipFile(saved, "w") as archive:
        archive.writestr("tensor/data.pkl", pickled)
        archive.writestr("tensor/data/0", bytes(4 * rows * width))
        archive.writestr("tensor/version", "3\n")
    return base64.b64encode(saved.getvalue()).decode()


def assert_answers_mixed_message(vllm_serve, to_adapter, **env):
    engine = vllm_serve(
        MODEL,
        enable_prompt_embeds=True,
        enable_lora=True,
        lora_modules=f"tuned={models.lora(MODEL, 'q_proj')}",
        # With blocking launches the fault cannot surface later, in another kernel.
        env={"CUDA_LAUNCH_BLOCKING": "1", **env},
    )
    content = [
        {"type": "prompt_embeds", "data": saved_zeros(ROWS, MODEL.config["hidden_size"])},
        {"type": "text", "text": "Hello"},
    ]
    name = "tuned" if to_adapter else engine.model
    reply = engine.chat([{"role": "user", "content": content}], model=name, max_tokens=2)
    assert reply.status_code == 200
    assert reply.json()["usage"]["prompt_tokens"] > ROWS


@pytest.mark.bug(BUG, affects=">=0.21,<0.29")
def test_default_runner(vllm_serve):
    assert_answers_mixed_message(vllm_serve, to_adapter=True)


@pytest.mark.needs_vllm(">=0.29,<0.34", reason="the V1 model runner as a choice")
@pytest.mark.bug(BUG)
def test_v1_runner(vllm_serve):
    assert_answers_mixed_message(vllm_serve, to_adapter=True, VLLM_USE_V2_MODEL_RUNNER="0")


@pytest.mark.control(BUG)
def test_request_to_the_base_model(vllm_serve):
    assert_answers_mixed_message(vllm_serve, to_adapter=False)
