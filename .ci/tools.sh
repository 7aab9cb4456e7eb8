# Sourced by the scripts here. It puts the pinned uv on PATH, and makes environments from the lists in pins/.
# An environment keeps a copy of its list, named `installed`, and is made anew when the list changes.
# shellcheck shell=bash

tools=${ROLLOUT_FARM_TEST_TOOLS:-$HOME/.cache/rollout-farm-tests}
pins=$(cd "$(dirname "${BASH_SOURCE[0]}")/pins" && pwd)

# is_current LIST FOLDER
is_current() {
  cmp --silent "$pins/$1.txt" "$2/installed"
}

# python_env LIST PYTHON [FOLDER]
python_env() {
  local venv=${3:-$tools/$1}
  is_current "$1" "$venv" && "$venv/bin/python" -c "" && return
  uv venv --quiet --no-config --no-project --clear --python "$2" "$venv"
  uv pip sync --quiet --no-config --python "$venv" "$pins/$1.txt"
  cp "$pins/$1.txt" "$venv/installed"
}

# conda_env NAME [FOLDER]
conda_env() {
  local list=conda-$1 prefix=${2:-$tools/$1}
  is_current "$list" "$prefix" && return
  command -v micromamba >/dev/null || { echo "micromamba is needed to install $1" >&2; exit 1; }
  rm -rf "$prefix"
  micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge --file "$pins/$list.txt"
  cp "$pins/$list.txt" "$prefix/installed"
}

if ! is_current uv "$tools/uv"; then
  python3 -m venv --clear "$tools/uv"
  "$tools/uv/bin/pip" install --quiet --disable-pip-version-check --requirement "$pins/uv.txt"
  cp "$pins/uv.txt" "$tools/uv/installed"
fi
mkdir -p "$tools/bin"
ln -sf ../uv/bin/uv "$tools/bin/uv"
export PATH=$tools/bin:$PATH UV_BUILD_CONSTRAINT=$pins/build.txt
