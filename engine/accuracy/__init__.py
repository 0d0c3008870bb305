"""The guard, and the measurements that it rests on."""
