"""The process of a worker whose group can be resized. It runs as `executors/worker.py` does."""

from stepgraph.runtime.executors.worker import main

if __name__ == "__main__":
    main("stepgraph.runtime.elastic.commands:ElasticCommands")
