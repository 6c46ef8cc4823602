#!/usr/bin/env bash
# Install as a stranger would: into a new environment outside the checkout, with no FFmpeg on the PATH.
set -euo pipefail
root="$(cd "$(dirname "$0")/.." && pwd)"
work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT
cd "$work"
export HF_HOME="${HF_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/huggingface}"  # the models need not come again

git clone -q "$root" source
"${PYTHON:-python3}" -m venv env
"${PYTHON:-python3}" -m venv tools
tools/bin/pip install -q build
tools/bin/python -m build -q --outdir dist source  # the wheel is built from the sdist
mkdir bin
ln -s "$(command -v git)" bin/git
tools/bin/python - "$root/README.md" > example.py <<'PYTHON'
import re, sys
print(*re.findall(r"```python\n(.*?)```", open(sys.argv[1], encoding="utf-8").read(), re.DOTALL), sep="\n")
PYTHON

try() {
  rm -rf cache mediakit-demo.jpg
  PATH="$work/env/bin:$work/bin" XDG_CACHE_HOME="$work/cache" mediakit demo
  PATH="$work/env/bin:$work/bin" XDG_CACHE_HOME="$work/cache" python example.py
  test -s mediakit-demo.jpg
  test -f env/lib/python*/site-packages/mediakit/py.typed
}

# People bring their own torch. Borrow the development environment's, if there is one: it is 5 GB with CUDA.
site="$(echo env/lib/python*/site-packages)"
theirs="$(cd "$root" && realpath -m "${VENV:-.venv}")/${site#env/}"
shopt -s nullglob
for package in "$theirs"/{torch,torchgen,functorch,torchvision,triton}{,-*,.libs} "$theirs"/{nvidia,cuda}*; do
  if [ -e "$package" ]; then cp -as "$package" "$site"; fi
done

env/bin/pip install -q --no-compile dist/*.whl
env/bin/pip check
try
PATH="$work/env/bin:$work/bin" XDG_CACHE_HOME="$work/cache" python source/.ci/pages.py --install
env/bin/pip uninstall -q -y mediakit
env/bin/pip install -q --no-compile "git+file://$work/source"
try
echo "The wheel and the git URL both install and run."
