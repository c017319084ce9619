from llamafactory.train.tuner import run_exp

from peft_materialize.trainer import RecordCallback

if __name__ == "__main__":
    run_exp(callbacks=[RecordCallback()])
