# shellcheck shell=bash
# Shared by the scripts in this folder. Progress goes to stderr, so that stdout can carry a result.

set -euo pipefail
shopt -s inherit_errexit
# Under root the servers run as another user, who must be able to read what is installed.
umask 022

checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
# shellcheck disable=SC2034 # for the scripts that source this
if ((EUID == 0)); then
    cache=${OUTBOX_CACHE:-/var/cache/outbox}
else
    cache=${OUTBOX_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/outbox}
fi

say() { echo "==> $*" >&2; }

die() {
    echo "error: $*" >&2
    exit 1
}

has() { command -v "$1" >/dev/null; }

version() { sed -n "s/^default_version = '\(.*\)'/\1/p" "$checkout/extension/outbox.control"; }

# apt_get ARGUMENT...
apt_get() {
    local sudo=()
    if ((EUID != 0)); then
        has sudo || die "sudo is missing; as root, run: apt-get ${*@Q}"
        sudo=(sudo)
    fi
    "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get -qq -y --no-install-recommends -o DPkg::Lock::Timeout=600 "$@" >&2
}

# need_packages NAME...: installs the Debian packages that are missing.
need_packages() {
    if ! has dpkg-query; then
        say "Not a Debian system: assuming that its equivalents of these are installed: $*"
        return
    fi
    local package missing=()
    for package; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] || missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    say "Installing ${missing[*]}"
    ((EUID == 0)) || has sudo || die "sudo is missing; as root, run: apt-get install ${missing[*]}"
    apt_get update
    apt_get install "${missing[@]}"
}

# cached DIRECTORY COMMAND...: has COMMAND fill DIRECTORY, once, however many checkouts ask at the same time.
cached() {
    local directory=$1
    shift
    [[ -e $directory/.complete ]] && return
    mkdir -p "$(dirname "$directory")"
    (
        flock 9
        [[ -e $directory/.complete ]] && exit
        rm -rf "$directory"
        "$@" >&2
        touch "$directory/.complete"
    ) 9>"$directory.lock"
}

# offer NAME PATH: shows the test harness where something is.
offer() {
    mkdir -p "$checkout/target/stack"
    ln -sfn "$2" "$checkout/target/stack/$1"
}

# fingerprint: a short name for what is on stdin.
fingerprint() { sha256sum | cut -c1-12; }

# replace SOURCE DESTINATION MODE: by rename, since writing into a loaded library crashes the server.
replace() {
    cmp -s "$1" "$2" && return
    [[ -w $(dirname "$2") ]] || die "cannot write to $(dirname "$2"); try: make install SUDO=sudo"
    install -m "$3" "$1" "$2.$$"
    mv -f "$2.$$" "$2"
}
