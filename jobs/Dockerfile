# From the checkout: docker build -f jobs/Dockerfile -t headcount .
# For GPU workers, add: --build-arg FLAVOUR=cu130
ARG FLAVOUR=cpu
FROM rayproject/ray:2.61.0-py314-${FLAVOUR}
WORKDIR /home/ray/headcount
COPY --chown=ray pyproject.toml constraints.txt README.md LICENSE ./
COPY --chown=ray platform platform
COPY --chown=ray jobs jobs
RUN pip install --no-cache-dir --constraint constraints.txt .
