def publish_with_capsule(context, finding, step, diagnosis, deadline, hold=None):
    context.reporter.publish(finding, hold_seconds=hold)


def discard(finding):
    pass
