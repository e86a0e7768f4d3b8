# The server, from the bundle that `./dev package bundle` leaves in dist/.
FROM debian:12-slim

RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/*

ARG BUNDLE=dist/warploom-*-linux-x86_64.tar.gz
ADD ${BUNDLE} /opt/
RUN ln -s /opt/warploom-*/bin/warploom /usr/local/bin/warploom \
    && useradd --create-home warploom \
    && install -d -o warploom /data

USER warploom
# NVIDIA's container toolkit supplies the driver.
ENV HF_HOME=/data NVIDIA_DRIVER_CAPABILITIES=compute,utility
EXPOSE 8000
ENTRYPOINT ["warploom", "serve", "--host", "0.0.0.0"]
