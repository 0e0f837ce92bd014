#!/usr/bin/env bash
# The CUDA tests, the demo and the GPU benchmarks, within ten minutes. Each result is written to FOLDER as it comes.
#
#     benchmarks/gpu.sh [FOLDER]              on a GPU; FOLDER is by default nbs/guide/results, which the docs show
#     benchmarks/gpu.sh --stand-in FOLDER     a rehearsal with no GPU, whose times mean nothing
#
# A machine with no network that lacks fastai, optimi or torchao needs the folder .whl, which `make wheels` fills on another machine.
set -uo pipefail
python=${PYTHON:-python3} plugin=() tests=(-n 8) bench=(--seconds 5 --budget 40) lean=(memory speed) limit=585 test_limit=170 lean_limit=150
if [[ ${1:-} == --stand-in ]]; then
    plugin=(-p fakecuda) tests=(-n 2) bench=(--seconds 0 --budget 1 --small) lean+=(--rehearse) limit=3600 test_limit=1500
    out=${2:?give a folder for the results}
else out=${1:-$(dirname "$0")/../nbs/guide/results}; fi
mkdir -p "$out" && out=$(cd "$out" && pwd) && cd "$(dirname "$0")/.." || exit
export PYTHONPATH="$PWD:$PWD/tests:$PWD/benchmarks${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1

if ! "$python" -c 'import fastai, optimi, torchao' 2>/dev/null; then
    site=$(mktemp -d) && trap 'rm -rf "$site"' EXIT
    "$python" -m pip install -q --no-index --no-deps --target "$site" .whl/*.whl || { echo 'No fastai, optimi or torchao: run `make wheels`, and bring .whl along.'; exit 1; }
    PYTHONPATH+=":$site"
fi

module() { timeout $((limit - SECONDS)) "$python" -c "${plugin:+import fakecuda; }import runpy; runpy.run_module('$1', run_name='__main__')" "${@:2}"; }
"$python" -c "${plugin:+import fakecuda; }import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'torch finds no CUDA device.')" || exit

failed=0
module fastamp.demo --device cuda --epochs 3 2>&1 | tee "$out/gpu-demo.log" || failed=1
module run "${bench[@]}" --no-compile --out "$out/gpu.md" || failed=1  # A first set of figures, before anything slow
timeout $test_limit "$python" -m pytest -v --tb=short "${plugin[@]}" "${tests[@]}" -m 'cuda and not pretrained' >"$out/gpu-tests.log" 2>&1 || failed=1
tail -n 20 "$out/gpu-tests.log"
limit=$((SECONDS + lean_limit < limit ? SECONDS + lean_limit : limit)) module lean "${lean[@]}" --out "$out/gpu-lean.md" || failed=1
module run "${bench[@]}" --out "$out/gpu-compiled.md" || failed=1
exit $failed
