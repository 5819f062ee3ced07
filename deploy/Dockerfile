# From the top of the checkout: docker build -f deploy/Dockerfile -t hsatrace .
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo install --locked --path tracer-user --root /out

FROM debian:bookworm-slim
COPY --from=build /out/bin/hsatrace /usr/local/bin/hsatrace
ENTRYPOINT ["hsatrace"]
CMD ["daemon", "--dir", "/var/lib/hsatrace"]
