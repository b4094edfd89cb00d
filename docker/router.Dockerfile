FROM python:3.11-slim AS build
RUN python -m venv /opt/limpet
COPY . /source
RUN /opt/limpet/bin/pip install --no-cache-dir '/source[otel,pdf]'

FROM python:3.11-slim
COPY --from=build /opt/limpet /opt/limpet
# A new volume at /var/lib/limpet takes this owner and mode. Group 0 is for any other user ID.
RUN useradd --uid 10001 limpet \
    && install --directory --owner limpet --group 0 --mode 770 /var/lib/limpet
USER 10001
ENV PATH=/opt/limpet/bin:$PATH LIMPET_HOST=0.0.0.0
EXPOSE 8000
HEALTHCHECK --interval=10s --start-period=30m \
    CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/ready')"]
ENTRYPOINT ["limpet"]
CMD ["route"]
