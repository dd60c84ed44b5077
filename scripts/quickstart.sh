#!/usr/bin/env bash
# Installs what is missing, builds, and trains the built-in demo at ZeRO stage 3: on every GPU, or on two CPU ranks.
#
#   scripts/quickstart.sh [TRAIN_LLM_OPTION...]
set -euo pipefail
source "$(dirname "$(realpath "$0")")/setup.sh"
[[ ${1:-} == --help || $* == -h ]] && show_usage

# Prints how many GPUs this process may use.
gpu_count() {
    local present
    present=$(nvidia-smi --list-gpus 2>/dev/null | grep -c '^GPU' || true)
    if [[ -v CUDA_VISIBLE_DEVICES ]] && ((present > 0)); then
        tr ',' '\n' <<<"$CUDA_VISIBLE_DEVICES" | grep -c '^[0-9GM]' || true
    else
        echo "$present"
    fi
}

"$root/scripts/build.sh"

gpus=$(gpu_count)
if ((gpus > 0)) && [[ $("$root/train_llm" --version) == *"without CUDA"* ]]; then
    say "warning: this build has no CUDA backend, so the GPUs stay idle (docs/install.md)"
    gpus=0
fi

if ((gpus > 0)); then
    layout=(-np "$gpus")
else
    layout=(--device cpu -np 2)
fi

say "running ./train_llm ${layout[*]} -z 3 $*"
exec "$root/train_llm" "${layout[@]}" -z 3 "$@"
