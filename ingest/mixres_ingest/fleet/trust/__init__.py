"""Who belongs to the fleet: its keys, its certificates, and the broker that checks them.

Read `keys` first, for the release key and the certificate authority. `mosquitto` configures and runs the fleet's own
broker, and `enrolment` sets that broker up and decides which devices may use it. `audit` checks their files.
"""
