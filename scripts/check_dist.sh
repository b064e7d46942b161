#!/usr/bin/env bash
# Installs gradkeel in each way that users can, in an environment of its own outside the checkout,
# and runs the doctor and the demo from there. Run `make dist` first, or `make check-dist` for both.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

python3 -m venv environment
pip=(environment/bin/python -m pip --quiet --disable-pip-version-check)
"${pip[@]}" install --no-compile "$(grep '^torch==' "$root/requirements/build.txt")"

check() {
  echo "== $1"
  "${pip[@]}" install --no-compile --no-cache-dir "$2"
  environment/bin/gradkeel doctor | tail -n 1
  environment/bin/gradkeel demo --steps 20 | tail -n 1
  "${pip[@]}" uninstall --yes gradkeel
}

check "The wheel" "$root"/dist/*.whl
# The wheel has shown that the CUDA kernels build from the sdist, and they take minutes.
export GRADKEEL_CUDA=OFF
check "The sdist" "$root"/dist/*.tar.gz
check "A git URL, at the last commit" "git+file://$root"
CXX=clang++ CXXFLAGS="-stdlib=libc++ -Werror" check "Clang and libc++" "$root"/dist/*.tar.gz
