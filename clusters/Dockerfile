FROM rayproject/ray:2.61.0-py311-gpu
COPY --chown=ray . /home/ray/rayspec
RUN pip install --no-cache-dir -c /home/ray/rayspec/constraints.txt /home/ray/rayspec s3fs
