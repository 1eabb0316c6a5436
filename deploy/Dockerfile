# From the repository's root: docker build --file deploy/Dockerfile --tag leakwatch .
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --package leakwatch

FROM debian:bookworm-slim
COPY --from=build /source/target/release/leakwatch /usr/bin/leakwatch
# Has NVIDIA's container runtime mount NVML, without claiming a GPU.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=utility
EXPOSE 9847
ENTRYPOINT ["leakwatch"]
CMD ["daemon", "--web.listen-address", ":9847"]
