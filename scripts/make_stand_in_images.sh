#!/usr/bin/env bash
# Makes stand-ins for the two base images, for a machine that reaches no container registry.
# They are this machine's release of Debian, from its own mirror, with its certificates and pip's index.
#
# Usage, as root: eval "$(scripts/make_stand_in_images.sh)"
# It prints the variables that make compose use them. An image that exists already is kept.
set -euo pipefail

read -r mirror release < <(
    apt-get indextargets --format '$(REPO_URI) $(CODENAME)' 'Label: Debian' 'Identifier: Packages'
) || { echo "apt knows no mirror of Debian. Run apt-get update first." >&2; exit 1; }

# Usage: make_image TAG PACKAGES FINISH, where FINISH changes the tree at $root.
make_image() (
    docker image inspect "$1" >/dev/null 2>&1 && exit
    root=$(mktemp -d)
    trap 'rm -rf --one-file-system "$root"' EXIT
    chmod 755 "$root"
    # In a mount namespace of its own, nothing that it mounts outlives it.
    unshare --mount debootstrap --variant=minbase --include="$2" "$release" "$root" "$mirror"
    "$3"
    rm -rf "$root"/var/cache/apt/* "$root"/var/lib/apt/lists/* "$root"/usr/share/{doc,locale,man}
    tar -C "$root" -c . | docker import --change 'ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin' - "$1"
) >&2

finish_python() {
    local index
    index=${PIP_INDEX_URL:-$(python3 -m pip config get global.index-url 2>/dev/null || true)}
    cp /etc/ssl/certs/ca-certificates.crt "$root/etc/ssl/certs/"
    printf '[global]\ncert = /etc/ssl/certs/ca-certificates.crt\n%s\n' \
        "${index:+index-url = $index}" > "$root/etc/pip.conf"
}

# The proxy's health check uses the wget of Alpine, which is BusyBox's.
finish_nginx() {
    ln -s busybox "$root/usr/bin/wget"
}

make_image "fedpriv-stand-in/python:$release" python3-pip,python3-venv,python-is-python3 finish_python
make_image "fedpriv-stand-in/nginx:$release" nginx,busybox finish_nginx

echo "export FEDPRIV_PYTHON_IMAGE=fedpriv-stand-in/python:$release"
echo "export FEDPRIV_PROXY_IMAGE=fedpriv-stand-in/nginx:$release"
# Such a machine does not reach torch's own index either.
echo "export FEDPRIV_TORCH_INDEX="
