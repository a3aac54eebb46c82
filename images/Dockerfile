# A default image: Debian's compilers, each pinned Python, and one CUDA toolkit.
# wheelgrid fetches the toolchains by hash and puts them in the build context.
ARG BASE
FROM ${BASE}

COPY debian.txt /usr/share/wheelgrid/debian.txt
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive xargs --arg-file=/usr/share/wheelgrid/debian.txt \
      apt-get install --yes --no-install-recommends --allow-downgrades \
 && rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb

# The Pythons lie where manylinux keeps them, so other tools can use this image too.
COPY python /opt/python
COPY cuda /usr/local/cuda

ENV CUDA_HOME=/usr/local/cuda \
    PATH=/usr/local/cuda/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
    LD_LIBRARY_PATH=/usr/local/cuda/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
