# Pass as a second -f file to expose the host's GPUs to the worker.
services:
  worker:
    build: {target: cuda}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
