# From the repository's root: docker build -f deploy/Dockerfile -t spurdog:0.2.0 .
# With --target slim, the image has no compiler and no router, and serves bundles.
FROM python:3.12-slim AS build-slim
WORKDIR /source
COPY . .
RUN python -m venv /opt/spurdog \
    && /opt/spurdog/bin/pip install --no-cache-dir -r deploy/requirements-runtime.txt \
    && /opt/spurdog/bin/pip install --no-cache-dir --no-deps .

FROM build-slim AS build
RUN /opt/spurdog/bin/pip install --no-cache-dir ".[router]"

FROM python:3.12-slim AS base
RUN useradd --uid 10001 --no-create-home --home-dir /cache spurdog && install -d -o spurdog -g spurdog /cache
# No model is built in: a program is compiled for the CPU that runs it.
ENV PATH=/opt/spurdog/bin:$PATH \
    SPURDOG_CACHE=/cache/spurdog \
    HF_HOME=/cache/huggingface \
    SPURDOG_HOST=0.0.0.0
USER 10001
VOLUME /cache
EXPOSE 8000
HEALTHCHECK --start-period=30m \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/health'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["spurdog"]
CMD ["--help"]

FROM base AS slim
COPY --from=build-slim /opt/spurdog /opt/spurdog

FROM base
COPY --from=build /opt/spurdog /opt/spurdog
