#!/bin/sh
# Creates .venv with the Python version in .python-version. If that version is not installed, installs it in .python/.
# PYTHON names an interpreter to try first.
set -eu
cd "$(dirname "$0")/.."
version=$(cat .python-version)
install_directory=$PWD/.python

# Runs the interpreter, because a pyenv shim exists even if its version is not selected, and Debian may omit ensurepip.
is_usable() {
    "$1" -c "import ensurepip, ssl, sys; sys.exit('%d.%d' % sys.version_info[:2] != '$version')" >/dev/null 2>&1
}

list_candidates() {
    printf '%s\n' "${PYTHON:-python3}"
    printf '%s\n' "$PATH" | tr : '\n' | sed "s|\$|/python$version|"
    printf '%s\n' "${PYENV_ROOT:-${HOME:-}/.pyenv}/versions/$version".*/bin/python "$install_directory"/*/bin/python3
}

find_python() {
    list_candidates | {
        while IFS= read -r candidate; do
            if is_usable "$candidate"; then
                printf '%s\n' "$candidate"
                exit 0
            fi
        done
        exit 1
    }
}

install_with_uv() {
    "$1" python install --no-bin --install-dir "$install_directory" "$version"
}

install_with_conda() {
    "$1" create --quiet --yes --prefix "$install_directory/conda" --override-channels --channel conda-forge "python=$version"
}

install_python() {
    if command -v uv >/dev/null && install_with_uv uv; then return; fi
    for tool in micromamba mamba conda; do
        if command -v "$tool" >/dev/null && install_with_conda "$tool"; then return; fi
    done
    python3 -m venv "$install_directory/uv" &&
        "$install_directory/uv/bin/python" -m pip install --quiet --disable-pip-version-check uv &&
        install_with_uv "$install_directory/uv/bin/uv"
}

if is_usable .venv/bin/python; then exit 0; fi
if ! python=$(find_python); then
    echo "headcount needs Python $version, which was not found. Installing it in .python/." >&2
    install_python >&2 || true
    if ! python=$(find_python); then
        echo "Cannot install Python $version. Install it, then run: make PYTHON=/path/to/python$version" >&2
        exit 1
    fi
fi
"$python" -m venv --clear .venv
