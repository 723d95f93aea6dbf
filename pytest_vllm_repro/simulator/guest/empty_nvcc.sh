#!/bin/sh
# DeepGEMM's compiler on a simulated card. It compiles a kernel for each shape, for seconds each, and none of
# them could run here. So this writes an empty kernel of the same name.
for word; do
  case $word in
    --version) exec "${CUDA_HOME:-/usr/local/cuda}/bin/nvcc" --version ;;
    *.cu) source=$word ;;
  esac
  case $previous in -o | --output-file) output=$word ;; esac
  previous=$word
done
name=$(sed -n 's/.*(&\([A-Za-z0-9_:]*\).*/\1/p' "$source" | head -n 1)
printf '.version 8.0\n.entry deep_gemm::%s() {}\n' "${name:-kernel}" >"$output"
