FROM python:3.11-slim AS build
RUN python -m venv /opt/limpet
COPY . /source
RUN /opt/limpet/bin/pip install --no-cache-dir '/source[otel]'

FROM python:3.11-slim
COPY --from=build /opt/limpet /opt/limpet
RUN useradd --uid 10001 limpet
USER 10001
ENV PATH=/opt/limpet/bin:$PATH LIMPET_HOST=0.0.0.0
EXPOSE 8000
HEALTHCHECK --interval=10s --start-period=30m \
    CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/ready')"]
ENTRYPOINT ["limpet"]
CMD ["route"]
