# Counting over HTTP on a cluster: `serve deploy jobs/serve.yaml`. See docs/serving.md.
proxy_location: Disabled # The gateway replaces it, because Serve's proxy cannot limit the body size.

applications:
  - name: headcount
    import_path: headcount.serving.deployment:application
    route_prefix: null
    args:
      models: [default] # Bundled names or model directories. The first is the default.
      host: 127.0.0.1 # Any other needs HEADCOUNT_TOKEN in the environment that the head's Ray was started in.
      port: 8000
      threads: 1 # Keep it equal to num_cpus below.
    deployments:
      - name: Gateway
        ray_actor_options:
          num_cpus: 0
          resources: { "node:__internal_head__": 0.001 } # On the head, so that its address is known.
      - name: Replica
        num_replicas: auto
        max_ongoing_requests: 32 # The gateway returns 429 well below this limit.
        autoscaling_config:
          min_replicas: 1
          max_replicas: 16
          target_ongoing_requests: 2
          upscale_delay_s: 5
          downscale_delay_s: 300
        ray_actor_options:
          num_cpus: 1
          # num_gpus: 0.5 # Two replicas on each GPU.
