from vllm.offline import LLM

LLM().generate("crash-below:0.21")
