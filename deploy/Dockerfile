# From the repository's root: docker build -f deploy/Dockerfile -t armstream:0.2.0 .

# The full image has a compiler, for platforms that lack a wheel.
FROM python:3.11.14-bookworm AS build
WORKDIR /source
COPY constraints.txt pyproject.toml README.md LICENSE ./
COPY stream_app stream_app
RUN python -m venv /opt/armstream \
    && /opt/armstream/bin/pip install --no-cache-dir --constraint constraints.txt '.[avro,protobuf]'

FROM python:3.11.14-slim-bookworm
COPY --from=build /opt/armstream /opt/armstream
RUN useradd --uid 10001 --home-dir /data --create-home armstream
# Caches go to /tmp, so the rest can be read-only. numba compiles for the processor that it finds at start.
ENV PATH=/opt/armstream/bin:$PATH NUMBA_CACHE_DIR=/tmp/numba MPLCONFIGDIR=/tmp/matplotlib
USER 10001
WORKDIR /data
EXPOSE 6066
ENTRYPOINT ["armstream"]
CMD ["worker"]
