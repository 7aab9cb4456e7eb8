FROM debian:bookworm-slim
RUN python3 -c 'import pytest' || (apt-get update && apt-get install -y --no-install-recommends python3-pytest)
WORKDIR /app
COPY stats.py .
