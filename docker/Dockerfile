# Builds from a clone, or from the folder of wheels that `fedpriv deploy` writes.
# The base needs Python 3.11 or later with venv and pip.
ARG FEDPRIV_PYTHON_IMAGE=python:3.11-slim

# fedpriv and its plugins, and the lists of what they need
FROM $FEDPRIV_PYTHON_IMAGE AS own
RUN python -m venv --without-pip /opt/fedpriv
COPY . /source
WORKDIR /source
# Further requirements, such as those of a plugin's file, with spaces between them
ARG FEDPRIV_PACKAGES
RUN if [ -d wheels ]; then set -- wheels/*.whl; else set -- .; fi \
    && python -m pip --python /opt/fedpriv/bin/python install --no-cache-dir --no-deps "$@" \
    && /opt/fedpriv/bin/python /opt/fedpriv/lib/*/site-packages/fedpriv/docker/needs.py > /needs.txt \
    && for need in $FEDPRIV_PACKAGES; do echo "$need"; done >> /needs.txt \
    && grep '^torch==' constraints.txt > /torch.txt

# The slow layers depend on those lists alone, so a change of source leaves them as they are.
FROM $FEDPRIV_PYTHON_IMAGE
RUN python -m venv --without-pip /opt/fedpriv \
    && useradd --uid 10001 --user-group --no-create-home fedpriv
# torch's CPU-only build is smaller by several GB. If this is empty, pip takes its usual index.
ARG FEDPRIV_TORCH_INDEX=https://download.pytorch.org/whl/cpu
COPY --from=own /torch.txt /opt/
# No party compiles or installs anything, so it needs no headers, no triton and no uv.
RUN python -m pip --python /opt/fedpriv/bin/python install --no-cache-dir -r /opt/torch.txt \
        ${FEDPRIV_TORCH_INDEX:+--index-url "$FEDPRIV_TORCH_INDEX"} \
    && rm -rf /opt/fedpriv/lib/*/site-packages/torch/include \
        /opt/fedpriv/lib/*/site-packages/torch/test /opt/fedpriv/lib/*/site-packages/triton
COPY --from=own /needs.txt /source/constraints.txt /opt/
RUN python -m pip --python /opt/fedpriv/bin/python install --no-cache-dir \
        -r /opt/needs.txt -c /opt/constraints.txt \
    && python -m pip --python /opt/fedpriv/bin/python uninstall --yes uv
# A container may run as any user, with only /tmp and its own volume to write to.
ENV PATH=/opt/fedpriv/bin:$PATH HOME=/tmp USER=fedpriv PYTHONUNBUFFERED=1
USER 10001:10001
CMD ["fedpriv", "--help"]
COPY --from=own /opt/fedpriv /opt/fedpriv
