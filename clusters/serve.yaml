# Serve's own default is every interface. To open the server to others, change the host and set RAYSPEC_API_KEY on the nodes.
http_options:
  host: 127.0.0.1
  port: 8000
proxy_location: HeadOnly
applications:
  - name: rayspec
    import_path: rayspec.serve:build_app
    route_prefix: /
    args:
      target:
        model: HuggingFaceTB/SmolLM2-1.7B-Instruct
      draft:
        model: HuggingFaceTB/SmolLM2-135M-Instruct
      max_queued: 256
