# One image for CPUs and GPUs: torch's wheels bring their own CUDA libraries.
FROM python:3.11-slim
# Triton compiles the launcher of the GPU's attention kernel when the engine starts.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -r /var/lib/apt/lists
# OpenShift runs an image under any user ID, in group 0. So that group may write where the user
# does, and USER and HOME are set, since torch fails for a user that /etc/passwd does not name.
RUN python -m venv /opt/limpet \
    && useradd --uid 10001 limpet \
    && install --directory --owner limpet --group 0 --mode 775 /home/limpet /models
ENV PATH=/opt/limpet/bin:$PATH LIMPET_HOST=0.0.0.0 HF_HOME=/models USER=limpet HOME=/home/limpet

# Dependencies first, so that a change to the source does not fetch gigabytes again.
COPY pyproject.toml /source/
RUN python -c "import tomllib; project = tomllib.load(open('/source/pyproject.toml', 'rb'))['project']; \
print(*project['dependencies'], *project['optional-dependencies']['engine'], sep='\n')" > /source/needs.txt \
    && pip install --no-cache-dir --requirement /source/needs.txt
COPY . /source
RUN pip install --no-cache-dir --no-deps /source

USER 10001
EXPOSE 8000
HEALTHCHECK --interval=10s --start-period=30m \
    CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["limpet"]
CMD ["engine"]
