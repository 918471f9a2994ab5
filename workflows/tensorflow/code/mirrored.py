"""Adds up one number from each worker."""

import os

import tensorflow as tf

strategy = tf.distribute.MultiWorkerMirroredStrategy()
own = strategy.run(lambda: tf.constant(int(os.environ["PODWRIGHT_RANK"]) + 1.0))
print(f"sum {strategy.reduce('SUM', own, axis=None).numpy():.0f}")
