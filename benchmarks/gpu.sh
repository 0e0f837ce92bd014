#!/usr/bin/env bash
# The CUDA tests and the GPU benchmark, within ten minutes. The figures go to the file that the docs show, after each workload.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1
"$python" -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "This needs a CUDA device, and torch finds none.")' || exit
timeout 150 "$python" -m pytest -q -n 8 -m 'cuda and not pretrained'
tests=$?
timeout $((585 - SECONDS)) "$python" benchmarks/run.py --seconds 8 --budget 45 --out "${1:-nbs/guide/results/gpu.md}" && exit $tests
