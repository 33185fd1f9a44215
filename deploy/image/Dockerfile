# From the top of the repository: docker build -f deploy/image/Dockerfile -t REGISTRY/dask-ensembles:TAG .
FROM python:3.14-slim-trixie

ENV PATH=/app/venv/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /app
COPY deploy/image/requirements.txt ./
RUN python3 -m venv venv && venv/bin/pip install --no-deps --only-binary :all: -r requirements.txt

COPY pyproject.toml README.md LICENSE source/
COPY dask_ensembles source/dask_ensembles
RUN pip install --no-deps ./source && pip check && rm -r source

# Kernels compiled for the builder's own processor would be compiled again on every other kind of node.
# x86-64-v3 is any with AVX2. For Arm, pass --build-arg CPU=neoverse-n1.
ARG CPU=x86-64-v3
ENV NUMBA_CPU_NAME=$CPU NUMBA_CPU_FEATURES="" NUMBA_CACHE_DIR=/app/kernels HOME=/tmp
COPY deploy/image/compile_kernels.py ./
# The directory stays writable, so that kernels for other input types are compiled once per container.
RUN python compile_kernels.py && chmod -R a+rwX kernels

USER 1000:1000
WORKDIR /tmp
CMD ["dask-ensembles", "--help"]
