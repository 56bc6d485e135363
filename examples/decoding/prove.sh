#!/usr/bin/env bash
# Captures a model's layers, adds the kernels of one_token.py, and proves what they gain.
# Usage: prove.sh llama|qwen2 DATASET [flags of kernelgauge prove]
set -euo pipefail
here=$(dirname "$0") family=$1 dataset=$2
program=(python "$here/decode.py" --family "$family")

kernelgauge trace "$dataset" --target torch.nn:Linear \
  --target "transformers.models.$family.modeling_$family:${family^}MLP" -- "${program[@]}"
for file in "$dataset"/definitions/*/*.json; do
  name=$(basename "$file" .json)
  entry=linear
  if grep -q '"bias"' "$file"; then entry=linear_with_bias; fi
  if [[ $name == *mlp_* ]]; then entry=gated_mlp; fi
  kernelgauge pack "$here/one_token.py" --entry "$entry" --definition "$name" \
    --name "${name}_one_token" --output "$dataset"
done
kernelgauge run "$dataset" --baseline compile
kernelgauge prove "$dataset" "${@:3}" -- "${program[@]}"
