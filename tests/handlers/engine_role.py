"""A handler that treats the process as its own, as engines do."""

import asyncio
import logging
import logging.config
import sys
import uuid
from asyncio import get_running_loop


def add_an_id_to_each_record():
    def make_record(*arguments, **named):
        record = logging.LogRecord(*arguments, **named)
        record.request_id = uuid.UUID(int=7)
        return record

    logging.setLogRecordFactory(make_record)


def drop_everything(record):
    return False


SET_UPS = {
    "nothing": lambda: None,
    "dictConfig": lambda: logging.config.dictConfig({"version": 1, "root": {"level": "CRITICAL"}}),
    "disable": logging.disable,
    "level": lambda: logging.basicConfig(level=logging.DEBUG),
    "format": lambda: logging.basicConfig(format="own format: %(message)s"),
    "force": lambda: logging.basicConfig(force=True, stream=sys.stdout),
    "added handler": lambda: logging.getLogger().addHandler(logging.StreamHandler()),
    "changed handler": lambda: logging.getLogger().handlers[0].addFilter(drop_everything),
    "record factory": add_an_id_to_each_record,
}


class Engine:
    def __init__(self):
        self.loop = get_running_loop()
        self.flushes = 0
        self.meeting = asyncio.Barrier(2)
        self.loop.run_until_complete(asyncio.sleep(0))
        logging.config.dictConfig({"version": 1})
        self.root_handlers = logging.getLogger().handlers.copy()

    def flush(self):
        self.flushes += self.loop.run_until_complete(asyncio.sleep(0, 1))

    async def __call__(self, job):
        if "set_up" in job.params or "file" in job.params:
            self.log_and_raise(**job.params)
        if "inference" in job.params:
            return await self.use_torch(job.params["inference"])
        return {"flushes": self.flushes, "has_torch": "torch" in sys.modules}

    def log_and_raise(self, words, set_up="nothing", file=None):
        self.reset_logging()
        SET_UPS[set_up]()
        if file:
            logging.basicConfig(filename=file)
        logging.getLogger(words).debug("debug %s", words)
        logging.error("error %s", words)
        print("printed", words, file=sys.stderr)
        raise ValueError(f"raised {words}")

    def reset_logging(self):
        logging.disable(logging.NOTSET)
        logging.setLogRecordFactory(logging.LogRecord)
        logging.getLogger().setLevel(logging.INFO)
        logging.getLogger().handlers[:] = self.root_handlers
        for handler in self.root_handlers:
            handler.removeFilter(drop_everything)

    async def use_torch(self, inference):
        import torch

        seen = [torch.is_inference_mode_enabled()]
        with torch.inference_mode(inference):
            await self.meeting.wait()
            seen.append(torch.is_inference_mode_enabled())
            await self.meeting.wait()
        return {"seen": [*seen, torch.is_inference_mode_enabled()]}
