# A headcount cluster on AWS: `ray up cluster.yaml`, from the checkout. See docs/aws.md.
# Ray's defaults for omitted keys install a nightly build and open ports, so the empty lists are intentional.
cluster_name: headcount
max_workers: 12
idle_timeout_minutes: 5
auth_mode: token # `ray up` copies this machine's token to every node.

provider:
  type: aws
  region: us-east-1 # CHANGE
  use_internal_ips: true
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  container_name: headcount
  image: rayproject/ray:2.61.0-py314-cpu
  run_options:
    - --ulimit nofile=65536:65536
    - --env RAY_AUTH_MODE=token
    - --env RAY_USAGE_STATS_ENABLED=0

head_node_type: head
available_node_types:
  head:
    resources: { CPU: 0 } # It runs the drivers, and no tasks.
    node_config: &node
      InstanceType: m7a.xlarge
      # It has Docker, and a driver for CUDA 13. Ray's default is Ubuntu 18.04, whose driver is too old for torch.
      ImageId: resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      IamInstanceProfile:
        Name: headcount-head # CHANGE: has the storage and autoscaler policies of docs/aws.md.
      NetworkInterfaces:
        - DeviceIndex: 0
          AssociatePublicIpAddress: false
          SubnetId: subnet-00000000000000000 # CHANGE: a private subnet with a NAT gateway.
          # CHANGE: a security group that allows traffic from itself, and SSH from where you run `ray up`.
          # Without one, Ray creates a group that allows SSH from any address.
          Groups: [sg-00000000000000000]
      MetadataOptions: { HttpTokens: required }
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: { VolumeSize: 150, VolumeType: gp3, Encrypted: true }
  cpu:
    min_workers: 0
    max_workers: 8
    resources: { CPU: 16 }
    node_config: &worker
      <<: *node
      InstanceType: c7a.4xlarge # Supports bfloat16.
      IamInstanceProfile:
        Name: headcount-worker # CHANGE: has the storage policy.
  gpu:
    min_workers: 0
    max_workers: 4
    resources: { CPU: 8, GPU: 1 }
    docker:
      worker_image: rayproject/ray:2.61.0-py314-cu130 # The gpu tag is CUDA 12.
    node_config:
      <<: *worker
      InstanceType: g6.2xlarge

file_mounts:
  /home/ray/headcount/constraints.txt: constraints.txt
  /home/ray/headcount/pyproject.toml: pyproject.toml

initialization_commands: []
setup_commands:
  # The dependencies alone, at the versions that the tests run with. Each job uploads headcount's code.
  - >-
    cd /home/ray/headcount &&
    python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')"
    > /tmp/requirements.txt &&
    pip install --quiet --constraint constraints.txt --requirement /tmp/requirements.txt boto3
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --metrics-export-port=8080 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --metrics-export-port=8080 --disable-usage-stats
