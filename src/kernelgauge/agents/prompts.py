"""What a model needs to know to write a CUDA solution that is bound through tvm-ffi."""

from pathlib import Path

FFI_PROMPT_SIMPLE = Path(__file__).with_name("ffi_basics.md").read_text("utf-8")
FFI_PROMPT = f"{FFI_PROMPT_SIMPLE}\n{Path(__file__).with_name('ffi_details.md').read_text('utf-8')}"
