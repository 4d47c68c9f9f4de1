# Builds from a clone, or from the folder of wheels that `fedpriv deploy init` writes.
FROM python:3.11-slim AS build
# torch's CPU-only build is smaller by several GB.
ARG PIP_EXTRA_INDEX_URL=https://download.pytorch.org/whl/cpu
COPY . /source
WORKDIR /source
RUN python -m venv /opt/fedpriv
RUN if [ -d wheels ]; then set -- wheels/*.whl; else set -- .; fi \
    && /opt/fedpriv/bin/pip install --no-cache-dir -c constraints.txt "$@"
# Only simulations use Ray, and no party installs or compiles anything.
RUN /opt/fedpriv/bin/pip uninstall --yes ray uv pip \
    && rm -r /opt/fedpriv/lib/python3.11/site-packages/torch/include \
    && rm -rf /opt/fedpriv/lib/python3.11/site-packages/torch/test

FROM python:3.11-slim
COPY --from=build /opt/fedpriv /opt/fedpriv
RUN useradd --uid 10001 --user-group --no-create-home fedpriv
# A container may run as any user, with only /tmp and its own volume to write to.
ENV PATH=/opt/fedpriv/bin:$PATH HOME=/tmp USER=fedpriv PYTHONUNBUFFERED=1
USER 10001:10001
CMD ["fedpriv", "--help"]
