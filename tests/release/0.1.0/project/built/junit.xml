<?xml version='1.0' encoding='utf-8'?>
<testsuites>
  <testsuite name="net for ethos-u55-128" tests="19" failures="0" skipped="3" errors="0" time="9.427">
    <testcase classname="qpipe.net" name="accuracy">
      <skipped message="the evaluation data has no labels" />
    </testcase>
    <testcase classname="qpipe.net" name="budget" />
    <testcase classname="qpipe.net" name="calibration-data" />
    <testcase classname="qpipe.net" name="cpu-fallback" />
    <testcase classname="qpipe.net" name="delegate-boundary" />
    <testcase classname="qpipe.net" name="export-mismatch" />
    <testcase classname="qpipe.net" name="float-island" />
    <testcase classname="qpipe.net" name="io-contract" />
    <testcase classname="qpipe.net" name="isa-contract" />
    <testcase classname="qpipe.net" name="kernel-dtype" />
    <testcase classname="qpipe.net" name="layout" />
    <testcase classname="qpipe.net" name="lowering-mismatch" />
    <testcase classname="qpipe.net" name="memory-plan" />
    <testcase classname="qpipe.net" name="missing-kernels" />
    <testcase classname="qpipe.net" name="output-mismatch">
      <skipped message="it needs expected outputs, from `qpipe check --data`" />
    </testcase>
    <testcase classname="qpipe.net" name="quantization-error" />
    <testcase classname="qpipe.net" name="saturation" />
    <testcase classname="qpipe.net" name="state">
      <skipped message="the program has no mutable buffer" />
    </testcase>
    <testcase classname="qpipe.net" name="unfused-activation" />
  </testsuite>
</testsuites>