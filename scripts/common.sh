# Set-up shared by the scripts. Everything here reports on stderr, and leaves stdout alone.
# shellcheck shell=bash

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cuda_cache=${XDG_CACHE_HOME:-${HOME:-}/.cache}/fata/cuda/lib
cores=$(nproc)

say() {
    printf '==> %s\n' "$*" >&2
}

die() {
    printf '%s: %s\n' "${0##*/}" "$*" >&2
    exit 1
}

# Packages. Each is wanted only when a probe fails, since another package may provide the same.

wanted_packages=()

# want PACKAGE PROBE...
want() {
    "${@:2}" >/dev/null 2>&1 || wanted_packages+=("$1")
}

has_header() {
    compgen -G "/usr/include/$1" || compgen -G "/usr/include/*-linux-gnu/$1" ||
        compgen -G "/usr/local/include/$1"
}

want_build_packages() {
    want gcc command -v cc
    want make command -v make
    want cmake command -v cmake
    want libc6-dev has_header stdio.h
    want libjson-c-dev has_header json-c/json.h
    want libpcre2-dev has_header pcre2.h
    want libutf8proc-dev has_header utf8proc.h
    want libmd-dev has_header sha2.h
    want libedit-dev has_header histedit.h
    want libevent-dev has_header event2/http.h
    want libxxhash-dev has_header xxhash.h
    want libcurl4-openssl-dev has_header curl/curl.h
    want ca-certificates test -s /etc/ssl/certs/ca-certificates.crt
}

want_python() {
    want python3-venv python3 -c 'import ensurepip'
}

want_libfuzzer() {
    apt-cache show libfuzzer-14-dev >/dev/null 2>&1 || return 0
    want libfuzzer-14-dev compgen -G '/usr/lib/llvm-*/lib/libFuzzer.a'
}

apt_get() {
    local sudo=()
    ((EUID == 0)) || sudo=(sudo)
    "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -q "$@" >&2 </dev/null
}

install_wanted() {
    ((${#wanted_packages[@]})) || return 0
    local packages=("${wanted_packages[@]}")
    wanted_packages=()
    if ! command -v apt-get >/dev/null; then
        say "There is no apt-get; install your system's equivalents of: ${packages[*]}"
        return 0
    fi
    if ((EUID != 0)) && ! command -v sudo >/dev/null; then
        say "Packages are missing. As root, run: apt-get install ${packages[*]}"
        return 1
    fi
    say "Installing ${packages[*]}"
    # One broken source fails the update, though the others may serve.
    apt_get update || true
    apt_get install -y --no-install-recommends "${packages[@]}"
}

# CUDA's libraries.

# The same places as Fata's loader.
has_library() {
    local folders folder
    IFS=: read -ra folders <<<"${LD_LIBRARY_PATH:-}"
    folders+=("${FATA_CUDA_LIB:-}" "${CUDA_HOME:+$CUDA_HOME/lib64}" /usr/local/cuda/lib64 "$cuda_cache")
    for folder in "${folders[@]}"; do
        [[ -n $folder && -e $folder/$1 ]] && return 0
    done
    [[ $(PATH=$PATH:/sbin:/usr/sbin ldconfig -p 2>/dev/null) == *$'\t'"$1 "* ]]
}

# Prints the newest major version of CUDA that the driver runs, or 0 without a driver.
driver_cuda_version() {
    local report
    report=$(timeout 30 nvidia-smi 2>/dev/null) || true
    if [[ $report =~ CUDA[A-Z\ ]*\ Version:\ *([0-9]+) ]]; then
        echo "${BASH_REMATCH[1]}"
    else
        echo 0
    fi
}

# Leaves the shared libraries of the wheels, flat, in the cache.
fetch_wheels() (
    mkdir -p "$cuda_cache" || exit
    # Beside the cache, so that each library arrives whole, by a rename.
    work=$(mktemp -d "$cuda_cache.XXXXXX") || exit
    trap 'rm -rf "$work"' EXIT
    python3 -m venv "$work/venv" >&2 || exit
    "$work/venv/bin/python" -m pip install --disable-pip-version-check --no-deps \
        --only-binary :all: --target "$work/wheels" "$@" >&2 </dev/null || exit
    # The library that has_library looks for goes last, after what it needs.
    for name in 'libnvrtc-builtins.so.*' 'libnvrtc.so.*'; do
        find "$work/wheels" -name "$name" -exec mv -f -t "$cuda_cache" {} + || exit
    done
)

# ensure_nvrtc NEWEST
# Gets NVRTC unless it is there for a CUDA from 12 to NEWEST.
ensure_nvrtc() {
    has_library "libnvrtc.so.$(($1 > 13 ? 13 : $1))" || has_library libnvrtc.so.12 || get_nvrtc "$1"
}

# get_nvrtc NEWEST
get_nvrtc() {
    local wheel='nvidia-cuda-nvrtc==13.0.*'
    (($1 >= 13)) || wheel='nvidia-cuda-nvrtc-cu12==12.9.*'
    want_python
    install_wanted || return
    say "Getting $wheel into $cuda_cache"
    fetch_wheels "$wheel"
}

# Building.

# configure FOLDER CMAKE_OPTION...
configure() {
    cmake -S "$root" -B "$root/$1" --log-level=WARNING "${@:2}" >/dev/null
}

# build FOLDER [TARGET]
build() {
    cmake --build "$root/$1" --parallel "$cores" ${2:+--target "$2"} >&2
}
