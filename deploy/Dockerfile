# From the repository's root: docker build -f deploy/Dockerfile -t tidings:0.1.0 .
ARG PYTHON_VERSION=3.14

# The full image has a compiler, for a platform on which a dependency has no wheel.
FROM python:${PYTHON_VERSION}-trixie AS build
WORKDIR /source
COPY pyproject.toml requirements.lock README.md LICENSE ./
COPY streams streams
COPY src src
RUN python -m venv --without-pip /opt/tidings
# As a constraint, the lock pins what the engine needs and brings in none of the development tools.
RUN python -m pip --python /opt/tidings/bin/python install --no-cache-dir --constraint requirements.lock '.[msk,protobuf,tracing]'

FROM python:${PYTHON_VERSION}-slim-trixie
RUN useradd --uid 10001 --user-group --no-create-home --shell /usr/sbin/nologin tidings
COPY --from=build /opt/tidings /opt/tidings
ENV PATH=/opt/tidings/bin:$PATH TIDINGS_LISTEN=0.0.0.0:8080
USER 10001:10001
EXPOSE 8080
ENTRYPOINT ["tidings"]
CMD ["run"]
