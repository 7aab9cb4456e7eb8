FROM debian:bookworm-slim
RUN useradd --create-home --uid 1234 agent && install -d -o agent /app
WORKDIR /app
