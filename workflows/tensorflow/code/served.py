"""The chief has a worker add to a variable that a parameter server holds."""

import tensorflow as tf

resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
if resolver.task_type != "chief":
    server = tf.distribute.Server(resolver.cluster_spec(), resolver.task_type, resolver.task_id, protocol="grpc")
    server.join()

strategy = tf.distribute.ParameterServerStrategy(resolver)
coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
with strategy.scope():
    total = tf.Variable(0.0)
add = tf.function(lambda number: total.assign_add(number))
for number in range(1, 5):
    coordinator.schedule(add, args=(tf.constant(float(number)),))
coordinator.join()
print(f"sum {total.numpy():.0f}")
