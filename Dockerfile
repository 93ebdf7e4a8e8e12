# Two targets: torch (the default, for the CPU) and numpy (small, without torch).
# Dependencies come before the code, so that a change to the code installs none of them again.
ARG BASE_IMAGE=python:3.11-slim

FROM ${BASE_IMAGE} AS base
# torch asks for the user's name and home, even under a uid that has neither.
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1 PYTHONUNBUFFERED=1 USER=proxgrid HOME=/tmp \
    PROXGRID_STATE=/state
# A new volume takes its folder's mode, so that any uid can run the image.
RUN python -m venv /opt/venv \
    && useradd --uid 10001 --user-group --home-dir /tmp proxgrid \
    && install -d -m 1777 /state /invitation
COPY pyproject.toml requirements.txt /opt/
RUN python -c 'import sys, tomllib; print(*tomllib.load(sys.stdin.buffer)["project"]["dependencies"], sep="\n")' \
    </opt/pyproject.toml >/opt/dependencies.txt \
    && pip install -c /opt/requirements.txt -r /opt/dependencies.txt
EXPOSE 7470 7471
ENTRYPOINT ["proxgrid"]

FROM base AS build
COPY . /src
RUN pip install --no-deps --prefix /out /src && install -m 755 /src/deploy/compose/* /out/bin

FROM base AS numpy
ARG PACKAGES
RUN [ -z "$PACKAGES" ] || pip install $PACKAGES
COPY --from=build /out /opt/venv
RUN proxgrid new /app --template numpy
USER 10001:10001

FROM base AS torch
# PyPI's torch brings gigabytes of CUDA, so only what it depends on comes from there.
RUN pip install -c /opt/requirements.txt --no-deps --index-url https://download.pytorch.org/whl/cpu torch \
    && pip install -c /opt/requirements.txt torch scikit-learn
ARG PACKAGES
RUN [ -z "$PACKAGES" ] || pip install $PACKAGES
COPY --from=build /out /opt/venv
RUN proxgrid new /app --template torch
USER 10001:10001
