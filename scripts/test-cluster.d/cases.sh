# shellcheck shell=bash
# The groups of scripts/test-cluster that check jobs on hosts made of namespaces.

readonly ALLREDUCE=(hccl-perf allreduce -b 256K -e 256K -n 1 -w 0 -c 1)
readonly RIGHT='Out of bounds values : 0 OK'
readonly MPIRUN=(mpirun --allow-run-as-root --oversubscribe --bind-to none -x HCCL_TIMEOUT
  --mca plm_rsh_agent remote --mca plm_rsh_no_tree_spawn 1)
export OMPI_MCA_oob_tcp_if_exclude=lab0,early0 # These would confuse Open MPI itself.

case_own_name_is_loopback() {
  HCCL_DEBUG=info expect "own name 127.0.1.1, and a useless bridge first" succeeds "$RIGHT" \
    'Rank +3 .* on n4' 'rank 0 is linked to rank 4 over shm' -- spread 5 hccl-perf alltoall \
    -b 64K -e 64K -n 1 -w 0 -c 1
}

# As in Kubernetes, no host knows rank 0's name until rank 0 is running.
case_late_name() {
  {
    until on n1 ss -Hltn | grep -q :29501; do sleep 0.05; done
    sleep 1 # The others have looked it up in vain by now.
    echo "10.8.0.1 master" | tee -a /run/n?.hosts >/dev/null
  } &
  MASTER_ADDR=master HCCL_SOCKET_IFNAME=eth0 expect "a name that resolves late" succeeds \
    "$RIGHT" -- spread 2 "${ALLREDUCE[@]}"
}

# Until the job is over, it calls each of n1's listeners and sends HTTP, or nothing.
probe_while() {
  # shellcheck disable=SC2016 # The prober expands these.
  on n2 bash -c 'trap "" PIPE; while sleep 0.05; do
    for port in $(on n1 ss -Hltn | sed -E "s/.*:([0-9]+) .*/\1/"); do
      exec {silent}<>/dev/tcp/10.8.0.1/$port {talker}<>/dev/tcp/10.8.0.1/$port || continue
      printf "GET /healthz HTTP/1.1\r\nHost: n1\r\nAccept: */*\r\n\r\n" >&$talker
      [[ -z $(cat <&$talker) ]] && echo "probed $port" || echo "answered on $port"
    done
  done' 2>/dev/null &
  local prober=$! status=0
  "$@" || status=$?
  kill "$prober"
  return "$status"
}

test_network() {
  need nft ss
  case_own_name_is_loopback
  FAULT="sleep 2" expect "health probes" succeeds "$RIGHT" ^probed '!^answered' -- \
    probe_while spread 4 "${ALLREDUCE[@]}"
  FAULT="export HCCL_SOCKET_IFNAME=lo" expect "loopback is not offered to another host" fails \
    'rank 2 cannot start: .*only loopback.* 10.8.0.1:29501' -- spread 4 "${ALLREDUCE[@]}"
  HCCL_TIMEOUT=3s MASTER_ADDR=n9 expect "a name that nobody knows" fails \
    'MASTER_ADDR: cannot resolve "n9"' -- spread 2 "${ALLREDUCE[@]}"
  case_late_name
  # shellcheck disable=SC2016 # Each rank expands it.
  KUBERNETES_SERVICE_HOST=10.8.0.9 expect "only rank 0 is told localhost, as by Kubeflow" succeeds \
    "$RIGHT" -- spread 3 sh -c '[ "$RANK" != 0 ] || MASTER_ADDR=localhost; exec "$@"' - "${ALLREDUCE[@]}"
  on_all nft 'add table ip service; add chain ip service out { type nat hook output priority 0; };
    add rule ip service out ip daddr 10.8.0.99 dnat to 10.8.0.1'
  MASTER_ADDR=10.8.0.99 HCCL_SOCKET_IFNAME=eth0 expect "an address that is forwarded to rank 0" \
    succeeds "$RIGHT" -- spread 3 "${ALLREDUCE[@]}"

  name_hosts 10.8.0.
  expect "own name unresolvable" succeeds "$RIGHT" -- spread 5 "${ALLREDUCE[@]}"
  name_hosts 10.8.1. 127.0.1.1
  expect "names on the second network" succeeds "$RIGHT" -- spread 4 "${ALLREDUCE[@]}"
  name_hosts 10.8.0. 127.0.1.1

  on_all nft 'add table inet wall; add chain inet wall in { type filter hook input priority 0; };
    add rule inet wall in iifname != lo tcp flags == syn tcp dport != 40000-40031 drop'
  HCCL_TIMEOUT=3s expect "a firewall: the address is reported" fails \
    'could not reach the rendezvous at 10.8.0.1:29501' -- spread 2 "${ALLREDUCE[@]}"
  HCCL_PORT_RANGE=40000-40031 expect "a firewall, with HCCL_PORT_RANGE" succeeds "$RIGHT" -- \
    spread 8 "${ALLREDUCE[@]}"
  HCCL_PORT_RANGE=40000-40031 HCCL_SOCKET_IFNAME=eth HCCL_SOCKET_STREAMS=2 \
    expect "the same on two rails" succeeds "$RIGHT" -- spread 4 "${ALLREDUCE[@]}"
  HCCL_PORT_RANGE=40000-40001 expect "too few ports" fails 'no port of HCCL_PORT_RANGE' -- \
    spread 5 "${ALLREDUCE[@]}"
  on_all nft delete table inet wall

  on_all ip -4 address flush eth0
  on_all ip -4 address flush eth1
  name_hosts fd00:8:: 127.0.1.1
  expect "IPv6 only, by name" succeeds "$RIGHT" -- spread 5 "${ALLREDUCE[@]}"
  MASTER_ADDR=fd00:8::1 expect "IPv6 only, by address" succeeds "$RIGHT" -- \
    spread 4 "${ALLREDUCE[@]}"
}

case_mpirun_elsewhere() {
  expect "mpirun on a host that has no rank" succeeds "$RIGHT" 'Rank +0 .* on n2' \
    'Rank +3 .* on n3' -- on n1 "${MPIRUN[@]}" -H n2:2,n3:2 -n 4 "${ALLREDUCE[@]}"
}

# Ranks show every command line in the namespace, and all that hccl's own programs can say.
case_token_is_secret() {
  local secret=s${SRANDOM}x$SRANDOM
  HCCL_TOKEN=$secret HCCL_DEBUG=trace expect "the token is in no log or command line" succeeds \
    'HCCL_TOKEN +<hidden>' 'is linked to' "!$secret" -- "$@" sh -c 'cat /proc/[0-9]*/cmdline |
      tr "\0" " "; hccl info && hccl doctor --json --no-measure && hccl-perf barrier -n 1 --json'
}

test_mpirun() {
  need mpirun "$BUILD/tests/beside_mpi"
  case_mpirun_elsewhere
  case_token_is_secret on n1 "${MPIRUN[@]}" -x HCCL_TOKEN -x HCCL_DEBUG -H n1,n2 -n 2
  expect "several communicators" succeeds '6 ranks, 3 measurements' '!^error .[^s]' -- \
    on n1 "${MPIRUN[@]}" -H n1:2,n2:2,n3:2 -n 6 --map-by node hccl doctor --min-bandwidth 1Mb/s
  local order
  for order in before after; do
    expect "hccl starts $order MPI" succeeds -- on n1 "${MPIRUN[@]}" -H n1:2,n2 -n 3 \
      --mca btl self,tcp --mca btl_tcp_if_include eth0 "$BUILD/tests/beside_mpi" "$order"
  done
  # shellcheck disable=SC2016 # Each rank expands it.
  expect "programs one after another" succeeds "$RIGHT" -- on n1 "${MPIRUN[@]}" -H n1:2,n2:2 -n 4 \
    sh -c '"$@" >/dev/null && "$@" >/dev/null && "$@"' - "${ALLREDUCE[@]}"
  HCCL_TIMEOUT=3s expect "a rank that never calls" fails 'not all ranks called' -- \
    on n1 "${MPIRUN[@]}" -n 1 -H n1 "${ALLREDUCE[@]}" : -n 1 -H n2 sleep 60
  RANK=0 WORLD_SIZE=1 MASTER_ADDR=localhost expect "stale variables of torchrun's" succeeds \
    'Rank +2 .* on n2' -- on n1 "${MPIRUN[@]}" -H n1:2,n2 -n 3 "${ALLREDUCE[@]}"
  expect "only PMIx's variables" succeeds 'Rank +2 .* on n2' -- on n1 "${MPIRUN[@]}" -H n1:2,n2 \
    -n 3 env -u OMPI_COMM_WORLD_RANK -u OMPI_COMM_WORLD_SIZE "${ALLREDUCE[@]}"
  expect "hccl run inside" succeeds 'Rank +2 ' -- \
    on n1 "${MPIRUN[@]}" -H n1,n2 -n 2 hccl run -n 3 "${ALLREDUCE[@]}"
  # As if Open MPI had been built with a PMIx of its own.
  expect "without PMIx" succeeds "$RIGHT" -- \
    on n1 "${MPIRUN[@]}" -H n1:2,n2:2 -n 4 env PMIX_VERSION=other "${ALLREDUCE[@]}"
  expect "without PMIx, and rank 0 elsewhere" fails 'set HCCL_COMM_ID' -- \
    on n1 "${MPIRUN[@]}" -H n2,n3 -n 2 env PMIX_VERSION=other "${ALLREDUCE[@]}"
  on n2 ip link add name early0 up type veth peer name early1
  on n2 sh -c 'ip link set early1 up && ip address add 172.30.0.2/24 dev early0 &&
    ip route add default dev early0'
  expect "rank 0's default route leads nowhere" succeeds "$RIGHT" -- \
    on n1 "${MPIRUN[@]}" -H n2,n3 -n 2 "${ALLREDUCE[@]}"
}

test_mpiexec() {
  need mpiexec.hydra
  local how order three='Rank +2 ' far=(-launcher rsh -launcher-exec /run/bin/remote -iface eth0 -hosts)
  local ways=(-genvall) built='' bin tree
  tree=$(dirname "${BASH_SOURCE[0]}")/../..
  bin=$(dirname "$(command -v mpiexec.hydra)")
  # Intel MPI has no -pmi-port, and its run-time package no compiler.
  if mpiexec.hydra -help 2>&1 | grep -q -- -pmi-port; then ways+=(-pmi-port); fi
  if "$bin/mpicc" "$tree/tests/control/beside_mpi.c" \
    -I "$tree/include" -L "$BUILD/lib" -Wl,-rpath,"$BUILD/lib:$bin/../lib" -lhccl -o /run/beside_mpi; then
    built=1
  fi
  for how in "${ways[@]}"; do
    expect "$how: one host, with a wrapper" succeeds "$RIGHT" "$three" -- \
      on n1 mpiexec.hydra "$how" -n 3 timeout 60 "${ALLREDUCE[@]}"
    # shellcheck disable=SC2016 # Each rank expands it.
    expect "$how: programs one after another" succeeds "$three" -- \
      on n1 mpiexec.hydra "$how" -n 3 sh -c '"$@" >/dev/null && "$@"' - "${ALLREDUCE[@]}"
    expect "$how: each rank in a PID namespace" succeeds "$three" -- \
      on n1 mpiexec.hydra "$how" -n 3 unshare --pid --fork --mount-proc "${ALLREDUCE[@]}"
    RANK=0 WORLD_SIZE=1 expect "$how: several hosts" succeeds "$RIGHT" "$three.* on n4" -- \
      on n1 mpiexec.hydra "$how" "${far[@]}" n2,n3,n4 -ppn 1 -n 3 "${ALLREDUCE[@]}"
    for order in ${built:+before after}; do
      FI_PROVIDER=tcp FI_TCP_IFACE=eth0 UCX_NET_DEVICES=eth0 expect "$how: hccl starts $order MPI" \
        succeeds -- on n1 mpiexec.hydra "$how" "${far[@]}" n1,n2 -ppn 2 -n 3 /run/beside_mpi "$order"
    done
  done
  HCCL_TIMEOUT=3s expect "a rank that never calls" fails 'not all ranks called' -- \
    on n1 mpiexec.hydra "${far[@]}" n1,n2 -ppn 1 -n 1 "${ALLREDUCE[@]}" : -n 1 sleep 5
  command -v mpiexec.gforker >/dev/null || return 0
  # shellcheck disable=SC2016 # Each rank expands it.
  expect "gforker" succeeds "$RIGHT" "$three" -- \
    on n1 mpiexec.gforker -n 3 sh -c '"$@" >/dev/null && "$@"' - "${ALLREDUCE[@]}"
  for order in ${built:+before after}; do
    expect "gforker: hccl starts $order MPI" succeeds -- on n1 mpiexec.gforker -n 3 /run/beside_mpi "$order"
  done
}

# on_two_nodes TORCHRUN-ARGUMENT...
on_two_nodes() {
  local status=0
  on n2 torchrun --nnodes 2 --node-rank 1 "$@" &
  on n1 torchrun --nnodes 2 --node-rank 0 "$@" || status=$?
  wait $! || status=$?
  return "$status"
}

test_torchrun() {
  need torchrun
  expect "static rendezvous" succeeds "$RIGHT" 'Rank +3 .* on n2' -- \
    on_two_nodes --nproc-per-node 2 --master-addr n1 --no-python "${ALLREDUCE[@]}"
  expect "c10d rendezvous" succeeds "$RIGHT" 'on n2' -- on_two_nodes --nproc-per-node 2 \
    --rdzv-backend c10d --rdzv-endpoint n1 --no-python "${ALLREDUCE[@]}"
  cat >/run/sum.py <<'END'
import torch, torch.distributed as dist
dist.init_process_group("hccl")
x = torch.tensor([dist.get_rank() + 1.0])
dist.all_reduce(x)
print(f"the sum is {x.item()}")
dist.destroy_process_group()
END
  # The installed package must use the library under test.
  LD_PRELOAD=$(find "$BUILD" -name libhccl.so -print -quit) \
    expect "the PyTorch backend" succeeds 'the sum is 3.0' -- on_two_nodes --master-addr n1 /run/sum.py
}

start_slurm() {
  mount -t tmpfs none /sys/fs/cgroup
  mkdir -p /run/slurm/{state,tmp}
  head -c 128 /dev/urandom | install -m 600 /dev/stdin /run/slurm/key
  munged --force --key-file /run/slurm/key --socket /run/slurm/munge --pid-file /run/slurm/munge.pid \
    --log-file /run/slurm/munge.log --seed-file /run/slurm/seed
  export SLURM_CONF=/run/slurm/slurm.conf
  echo CgroupPlugin=cgroup/v1 >/run/slurm/cgroup.conf
  cat >$SLURM_CONF <<END
ClusterName=test
SlurmctldHost=n1(10.8.0.1)
AuthInfo=socket=/run/slurm/munge
StateSaveLocation=/run/slurm/state
SlurmdSpoolDir=/run/slurm/%n
SlurmctldPidFile=/run/slurm/controller.pid
SlurmdPidFile=/run/slurm/%n.pid
SlurmctldLogFile=/run/slurm/controller.log
SlurmdLogFile=/run/slurm/%n.log
ProctrackType=proctrack/pgid
TmpFS=/run/slurm/tmp
TaskPlugin=task/none
MailProg=/bin/true
MessageTimeout=60
SlurmdParameters=config_overrides
SelectType=select/cons_tres
NodeName=n[1-4] NodeAddr=10.8.0.[1-4] CPUs=4
PartitionName=all Nodes=ALL Default=YES
END
  on n1 slurmctld
  on_all sh -c 'mount -t tmpfs none /sys/fs/cgroup && mount -t tmpfs none /run/slurm/tmp && slurmd'
  for _ in {1..120}; do
    [[ $(on n1 sinfo -h -t idle -o %D) != 4 ]] || return 0
    sleep 0.5
  done
  tail /run/slurm/*.log
  missing "a Slurm that starts"
}

# /run/slurm/tmp is each host's own, and a SLURM_CONF that names no socket hides MUNGE.
case_slurm_secrets() {
  local apart=(env -C /run/slurm/tmp HOME=/run/slurm/tmp) no_munge=(env SLURM_CONF=/dev/null)
  expect "hosts that share only MUNGE" succeeds "$RIGHT" -- \
    on n1 srun -N 2 -n 4 "${apart[@]}" "${ALLREDUCE[@]}"
  expect "only the working folder" succeeds "$RIGHT" -- \
    on n1 srun -N 2 "${apart[@]}" "${no_munge[@]}" env -C /run/tmp "${ALLREDUCE[@]}"
  expect "only PMIx" succeeds "$RIGHT" -- \
    on n1 srun --mpi=pmix -N 2 "${apart[@]}" "${no_munge[@]}" "${ALLREDUCE[@]}"
  HCCL_TIMEOUT=3s expect "nothing" fails 'export one secret HCCL_TOKEN' -- \
    on n1 srun -N 2 "${apart[@]}" "${no_munge[@]}" "${ALLREDUCE[@]}"
  # Before rank 1 starts, another user runs the same program with the same variables.
  # shellcheck disable=SC2016 # Each rank expands it.
  expect "another user is not admitted" succeeds "$RIGHT" 'rank 1 cannot prove.*Unauthorized' -- \
    on n1 srun -N 2 sh -c '[ "$SLURM_PROCID" = 0 ] ||
      setpriv --reuid 65534 --regid 65534 --clear-groups "$@"; exec "$@"' - "${ALLREDUCE[@]}"
  expect "no key is left behind" succeeds '!hccl-key' -- ls -A "$HOME" /run/tmp
}

test_slurm() {
  need slurmctld slurmd srun sbatch munged mpirun
  export HOME=/run/home && mkdir "$HOME"
  start_slurm
  expect "srun" succeeds "$RIGHT" 'Rank +7 .* on n4' -- on n1 srun -N 4 -n 8 "${ALLREDUCE[@]}"
  expect "srun, cyclic and from another host" succeeds "$RIGHT" 'Rank +2 .* on n3' -- \
    on n1 srun -w 'n[3-4]' -n 4 -m cyclic "${ALLREDUCE[@]}"
  expect "srun --mpi=pmix" succeeds "$RIGHT" -- on n1 srun --mpi=pmix -N 2 "${ALLREDUCE[@]}"
  expect "srun --mpi=pmi2" succeeds "$RIGHT" -- on n1 srun --mpi=pmi2 -N 2 "${ALLREDUCE[@]}"
  expect "a heterogeneous job" succeeds "$RIGHT" 'Rank +0 .* on n3' 'Rank +2 .* on n2' -- \
    on n1 srun -n 1 -w n3 "${ALLREDUCE[@]}" : -n 2 -w n2 "${ALLREDUCE[@]}"
  expect "a heterogeneous step" succeeds "$RIGHT" 'Rank +2 ' -- \
    on n1 salloc -w 'n[3-4]' -n 8 srun -N 1 -n 1 "${ALLREDUCE[@]}" : -N 1 -n 2 "${ALLREDUCE[@]}"
  expect "rank 0 is not on the first host" succeeds "$RIGHT" 'Rank +0 .* on n3' -- \
    on n1 srun -m arbitrary -w n3,n2,n3 -n 3 "${ALLREDUCE[@]}"
  MASTER_ADDR=n2 expect "MASTER_ADDR, with no port and no task there" succeeds "$RIGHT" -- \
    on n1 salloc -w 'n[2-4]' srun -N 2 -n 2 -r 1 "${ALLREDUCE[@]}"
  RANK=0 WORLD_SIZE=1 expect "stale variables of torchrun's" succeeds 'Rank +2 ' -- \
    on n1 srun -N 2 -n 3 "${ALLREDUCE[@]}"
  expect "hccl run inside" succeeds 'Rank +2 ' -- on n1 srun -N 2 hccl run -n 3 "${ALLREDUCE[@]}"
  case_slurm_secrets
  expect "two steps at once" succeeds "$RIGHT" -- on n1 salloc -N 2 -n 4 sh -c \
    'srun --exact -n 2 "$@" & srun --exact -n 2 "$@" && wait $!' - "${ALLREDUCE[@]}"
  expect "mpirun in an allocation" succeeds "$RIGHT" 'on n3' -- on n1 salloc -w 'n[2-3]' \
    mpirun --allow-run-as-root --bind-to none "${ALLREDUCE[@]}"
  expect "hccl doctor" succeeds '4 ranks, 4 measurements: 0 errors' -- \
    on n1 srun -N 4 hccl doctor --min-bandwidth 1Mb/s
  name_hosts none- 127.0.1.1
  HCCL_SOCKET_IFNAME=eth0 expect "nodes that only Slurm knows" succeeds "$RIGHT" -- \
    on n1 srun -w 'n[2-3]' "${ALLREDUCE[@]}"
  # The first host finds the job's network by the route to another.
  name_hosts 10.8.1. 127.0.1.1
  on_all ip link set eth0 mtu 1400
  expect "names on the second network" succeeds 'n1.0. eth1 +n2.1. eth1' -- \
    on n1 srun -N 2 hccl doctor
}

# limit MBIT RAIL HOST-NUMBER...
limit() {
  local n
  for n in "${@:3}"; do
    tc qdisc replace dev "to$2-$n" root tbf rate "$1mbit" burst 32kb limit 4mb
  done
}

doctor() { HCCL_SOCKET_IFNAME=eth spread 4 hccl doctor "$@"; }

case_port_down() {
  ip link set to1-3 down
  expect "an unplugged interface" fails '^error .port. n3 .rank 2.: eth1 is down' -- \
    doctor --no-measure
  ip link set to1-3 up
}

test_doctor() {
  limit 200 0 1 2 3 4
  limit 200 1 1 2 3 4
  expect "a healthy cluster" succeeds '8 measurements: 0 errors, 0 warnings' -- doctor
  expect "all pairs" succeeds '12 measurements: 0 errors' -- doctor --all-pairs
  expect "below the minimum" fails '^error .slow.' -- doctor --min-bandwidth 1Gb/s
  FAULT="ulimit -n 200; export HCCL_REPRODUCIBLE=1" expect "a limit and a setting" fails \
    '^warning .descriptors. n3' '^error .setting. n3 .*HCCL_REPRODUCIBLE' -- doctor --no-measure

  limit 20 1 3
  expect "a slow rail" fails '^error .slow. eth1 of n3 ' ' 1 error,' -- doctor
  limit 200 1 3

  ip link set to1-3 nomaster
  expect "a rail cut behind the switch port" fails '^error .broken. eth1 of n3 ' ' 1 error,' -- \
    doctor --timeout 3s
  ip link set to1-3 master switch1

  bridge link set dev to1-2 isolated on
  bridge link set dev to1-3 isolated on
  expect "one path cut" fails '^error .broken. the path between eth1 of n2 .* and eth1 of n3' \
    ' 1 error,' -- doctor --timeout 3s
  bridge link set dev to1-2 isolated off
  bridge link set dev to1-3 isolated off

  on n3 ip link set eth1 mtu 1400
  expect "a host's MTU" fails '^error .mtu. n3 .*eth1 has an MTU of 1400, but it is 1500' -- \
    doctor --no-measure
  # Segments that are not yet cut to size would pass any MTU.
  on_all ip link set eth1 mtu 9000 gso_max_segs 1
  for n in 1 2 4; do ip link set "to1-$n" mtu 9000; done
  ip link set to1-3 mtu 4000
  expect "a switch port's MTU" fails '^error .mtu. eth1 of n3 .* not large ones' ' 1 error,' -- \
    doctor --timeout 3s
  ip link set to1-3 mtu 9000

  case_port_down
  ip link set to0-3 nomaster
  HCCL_TIMEOUT=3s expect "a host that cannot be met" fails '^error .job. .*missing: rank 2' \
    'rank 2 .*10.8.0.1:29501' -- doctor
}

test_quick() {
  case_own_name_is_loopback
  if command -v mpirun >/dev/null; then case_mpirun_elsewhere; fi
  case_late_name
  case_token_is_secret spread 2
  case_port_down
}
