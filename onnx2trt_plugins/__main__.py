from onnx2trt_plugins.cli import main

main(prog_name="onnx2trt-plugins")
