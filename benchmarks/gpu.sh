#!/bin/sh
# Run `fvedge doctor`, the GPU tests and `fvedge bench`, and write the output of each to a directory.
# The last step compares the GPU path with its targets: 10x the PyTorch baseline, and a p50 under 0.5 ms.
# The baseline's network runs on the GPU. Its FAISS search runs on the CPU, unless $BACKEND names faiss-gpu.
# Usage: benchmarks/gpu.sh OUTPUT_DIRECTORY
# $PYTHON (default python3) must have fvedge, its `test` extra, timm, and PyTorch with CUDA.
# $BACKEND (default tensorrt) sets `bench --backend`, and $TRIES (default 500) sets `bench --tries`.
output_directory=${1:?specify the output directory}
python=${PYTHON:-python3}
test_directory=$(dirname "$0")/../tests/runtime
exit_code=0
mkdir -p "$output_directory" || exit 2
export PYTHONUNBUFFERED=1

run_fvedge() { "$python" -X faulthandler -c 'from fvedge.cli.main import main; main()' "$@"; }

run_benchmark() {
    run_fvedge bench --backend "${BACKEND:-tensorrt}" --tries "${TRIES:-500}" --json >"$output_directory/bench.json" &&
        "$python" - "$output_directory/bench.json" <<'PYTHON'
import json, pathlib, sys

report = json.loads(pathlib.Path(sys.argv[1]).read_text())
print(f"{report['machine']}; {report['fingers']:,} fingers; {report['accepted']} of {report['probes']} probes accepted")
for row in report["rows"]:
    print(f"{row['name']:<24}{row['runs_on']:<17}p50 {row['whole']['p50_ms']:.3f} ms, p99 {row['whole']['p99_ms']:.3f} ms")
baseline = next((row for row in report["rows"] if row["runs_on"] == "pytorch-cuda"), None)
if baseline is None:
    sys.exit("The PyTorch baseline did not run on the GPU; install timm, and PyTorch with CUDA.")
latency_ms = report["rows"][0]["whole"]["p50_ms"]
ratio = baseline["whole"]["p50_ms"] / latency_ms
print(f"PyTorch baseline over fvedge: {ratio:.1f}x (target 10x); fvedge p50: {latency_ms:.3f} ms (target 0.5 ms)")
sys.exit(ratio < 10 or latency_ms >= 0.5)
PYTHON
}

# A failed step does not stop the later steps, so one run yields every result.
run_step() {
    name=$1
    shift
    "$@" >"$output_directory/$name.txt" 2>&1 || exit_code=1
    printf '\n== %s\n' "$name"
    cat "$output_directory/$name.txt"
}

run_step doctor run_fvedge doctor
run_step tests "$python" -m pytest -m gpu -q -rfEsp --tb=short -p no:cacheprovider \
    "$test_directory/inference/test_backends.py" "$test_directory/accelerator"
run_step bench run_benchmark
exit $exit_code
