#!/usr/bin/env bash
# Installs the last commit in a clean environment outside the checkout, and uses it: first as the wheel that
# `make wheel` builds from the sdist, then from a git URL. Usage: packages.sh PYTHON [wheel | git]
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH LD_LIBRARY_PATH
export PIP_QUIET=1 PIP_DISABLE_PIP_VERSION_CHECK=1 WARPWELD_CACHE_DIR="$work/cache"

"$1" -m venv environment
PATH="$work/environment/bin:$PATH"
git clone --quiet "$checkout" clone
pip install build

install_and_use() {
  echo "== $1"
  pip install --no-compile "$1"
  warpweld doctor
  warpweld run clone/examples/programs/residual_norm.py --set tokens=4 --strict
  warpweld explain clone/examples/programs/residual_norm.py --html page.html >/dev/null
  warpweld export clone/examples/programs/residual_norm.py -o exported --force
  warpweld save clone/examples/programs/residual_norm.py --set tokens=4 -o model.ww --strict
  (cd environment/lib/python*/site-packages/warpweld && ls py.typed _core.pyi)
  pip uninstall --yes warpweld
}

for way in ${2:-wheel git}; do
  if [ "$way" = git ]; then
    install_and_use "git+file://$work/clone"
  else
    { python -m build --sdist --outdir . clone && tar xf warpweld-*.tar.gz && make -C warpweld-*/ wheel; } >build.log 2>&1 ||
      { cat build.log; exit 1; }
    install_and_use warpweld-*/dist/*manylinux*.whl
  fi
done
