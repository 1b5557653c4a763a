# The hosts of cluster.hostfile or cluster.hosts, started over ssh. With ssh=false, run the same command on each.
kind: hostfile
