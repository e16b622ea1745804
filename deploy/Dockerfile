# The auditor and its pages, without torch. From the repository's root:
#   docker build -f deploy/Dockerfile -t gradaudit:0.1.0 .
FROM python:3.11-slim AS build
WORKDIR /src
COPY pyproject.toml README.md LICENSE ./
COPY agent agent
COPY auditor auditor
COPY cli cli
COPY protos protos
RUN python -m venv /opt/gradaudit && /opt/gradaudit/bin/pip install --no-cache-dir '.[server,ui]'

FROM python:3.11-slim
COPY --from=build /opt/gradaudit /opt/gradaudit
RUN useradd --uid 10001 --user-group --no-create-home gradaudit \
    && install -d -o gradaudit -g gradaudit /data
ENV PATH=/opt/gradaudit/bin:$PATH \
    GRADAUDIT_LISTEN=[::]:7070 \
    GRADAUDIT_METRICS=[::]:9470 \
    GRADAUDIT_DB=/data/gradaudit.db
USER 10001:10001
VOLUME /data
EXPOSE 7070 7071 9470
ENTRYPOINT ["gradaudit"]
CMD ["serve"]
