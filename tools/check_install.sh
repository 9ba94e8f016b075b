#!/usr/bin/env bash
# Installs the project outside the checkout, from a wheel and from a git URL (which gives the last
# commit). Each installation converts, verifies and trains on the fixtures, and on the real
# structures in ../shared/data if that directory exists.
# Usage, in the checkout: bash tools/check_install.sh PYTHON
set -euo pipefail
unset PYTHONPATH
python=$(realpath -s "$1")
checkout=$(pwd)
real_structures=$checkout/../shared/data/structures
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

run_pip() {
    venv/bin/python -m pip --quiet "$@"
}

convert_and_train() {
    venv/bin/graphrecord-convert "$@" -o out.tfrecord --overwrite
    venv/bin/graphrecord-verify out.tfrecord
    venv/bin/graphrecord-inspect out.tfrecord >/dev/null
    venv/bin/python "$checkout/tools/demo.py" out.tfrecord
}

check_installation() {
    venv/bin/python -c 'import graphrecord, sys; assert graphrecord.__file__.startswith(sys.prefix)'
    venv/bin/graphrecord-verify "$checkout/fixtures/golden/v1"
    convert_and_train "$checkout/fixtures/structures"
    if [ -d "$real_structures" ]; then
        # Some entries contain no protein, and some are present in several formats.
        convert_and_train "$real_structures" --skip-bad --allow-repeated-ids
    fi
}

cd "$scratch"
"$python" -m venv --without-pip venv
# Reuse PYTHON's packages, because installing torch takes minutes. Python reads no .pth files in a
# directory added this way, so an editable installation of the checkout cannot be imported.
print_site_packages='import sysconfig; print(sysconfig.get_path("platlib"))'
"$python" -c "$print_site_packages" >"$(venv/bin/python -c "$print_site_packages")/base.pth"

run_pip wheel --no-deps "$checkout"
wheel=$(echo ./*.whl)
run_pip install --ignore-installed --no-deps "$wheel"
run_pip install "${wheel}[bcif]"  # Installs the dependencies that PYTHON lacks.
check_installation

run_pip uninstall --yes graphrecord
run_pip install --ignore-installed --no-deps "git+file://$checkout"
check_installation
