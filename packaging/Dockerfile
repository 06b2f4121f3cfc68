# Two images, built from the top of the checkout: --target postgres and --target relay.
ARG PG=17

FROM rust:1.95-bookworm AS rust

FROM postgres:${PG}-bookworm AS build
COPY --from=rust /usr/local/cargo /usr/local/cargo
COPY --from=rust /usr/local/rustup /usr/local/rustup
ENV CARGO_HOME=/usr/local/cargo RUSTUP_HOME=/usr/local/rustup PATH=/usr/local/cargo/bin:$PATH
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates make "postgresql-server-dev-$PG_MAJOR"
WORKDIR /outbox
COPY . .
RUN make package MAJORS="$PG_MAJOR"

FROM postgres:${PG}-bookworm AS postgres
COPY --from=build /outbox/target/packages/postgresql-*.deb /tmp/
RUN dpkg -i /tmp/*.deb && rm /tmp/*.deb
CMD ["postgres", "-c", "shared_preload_libraries=outbox", "-c", "wal_level=logical"]

FROM debian:bookworm-slim AS relay
COPY --from=build /outbox/target/packages/outbox_*.deb /tmp/
RUN apt-get update && apt-get install -y --no-install-recommends ca-certificates /tmp/*.deb \
    && rm -r /tmp/*.deb /var/lib/apt/lists
USER outbox
ENTRYPOINT ["outbox"]
CMD ["relay"]
