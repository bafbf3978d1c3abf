"""The training loop. Every rank runs it."""

from mopd.base.errors import MopdError
from mopd.rpc.scrapes import until_scraped
from mopd_trainer.trainer import Trainer


def train(trainer: Trainer) -> None:
    training, record = trainer.training, trainer.record

    def due(every: int, update: int) -> bool:
        return update == record.last_update or (every > 0 and update % every == 0)

    try:
        trainer.publish()  # The initial or the resumed weights. The first version announced opens the run.
        if trainer.update == 0 or due(training.eval_every, trainer.update):
            trainer.evaluate()
            trainer.stop_if_reached()
        while (update := trainer.update + 1) <= record.last_update:
            batch = trainer.take(update)
            trainer.learn(update, batch)  # If the run has diverged, this stops it or takes it back.
            trainer.publish()
            if due(training.checkpoint_every, update):
                trainer.begin_checkpoint()  # Its tensors are written during any evaluation, and the next gradient.
            if evaluated := due(training.eval_every, update):
                trainer.evaluate()  # Training may go on meanwhile, but nothing newer is announced until it ends.
                trainer.stop_if_reached()  # Then this update is the last.
            if due(training.checkpoint_every, update) or (evaluated and trainer.may_be_best()):
                trainer.checkpoint()
        trainer.follow(until_scraped)  # The last scores would otherwise end with this process.
        trainer.conclude()  # A ruined or empty run ends here, with no export.
        trainer.tenancy.take()  # The export reads the weights.
    except MopdError as error:
        trainer.stop(error)  # Every rank gets here together.
        raise
    except Exception:  # A crash, such as running out of memory, may be this rank's alone.
        trainer.saver.checkpoints.linger(trainer.saver.shutdown_seconds / 2)
        raise
    trainer.export()
